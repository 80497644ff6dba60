# Every target sets up what it needs in a local venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
BENCHMARL := $(VENV)-benchmarl
ATARI := $(VENV)-atari
GYM := $(VENV)-gym
RLLIB := $(VENV)-rllib
PEERS := $(VENV)-peers
OLDEST := $(VENV)-oldest
SETUP := pyproject.toml constraints.txt
PYTEST := pytest pytest-timeout pytest-xdist

# The tests start hundreds of processes, and each would otherwise compile the package again.
unexport PYTHONDONTWRITEBYTECODE
export SDL_VIDEODRIVER ?= dummy

.PHONY: demo test test-slow test-ray test-packages lint docs bench bench-gym bench-peers soak

demo: $(VENV)/has-demo
	$(BIN)/marlenv rollout tictactoe_v3 --steps 10000
	$(BIN)/marlenv rollout fast/tictactoe_v3 --steps 1000 --envs 4096
	$(BIN)/marlenv rollout pistonball_v6 n_pistons=21 --steps 50

test: $(VENV)/has-test
	$(BIN)/pytest -q -n 2 --dist worksteal -m "not slow and not ray" $(ARGS)

test-slow: $(VENV)/has-test
	$(BIN)/pytest -q -n 2 --dist worksteal -m slow $(ARGS)

test-ray: $(VENV)/has-test
	test/loopback $(BIN)/pytest -q -m ray $(ARGS)

# Each name is a marker and a venv. `oldest` and `atari` can be given too.
WITH ?= gym rllib benchmarl
test-packages: $(foreach name,$(WITH),$(VENV)-$(name)/has-$(name))
	for name in $(WITH); do test/loopback $(VENV)-$$name/bin/pytest -q -n 2 -m $$name $(ARGS) || exit; done

lint: $(VENV)/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/has-dev
	$(BIN)/mkdocs build --strict

bench: $(VENV)/has-bench
	$(BIN)/python benchmarks/run.py $(ARGS)

bench-gym: $(GYM)/has-gym
	test/loopback $(GYM)/bin/python benchmarks/other_apis.py

bench-peers: $(VENV)/has-bench $(PEERS)/has-peers
	PEERS_PYTHON=$(PEERS)/bin/python $(BIN)/python benchmarks/run.py $(ARGS)

soak: $(VENV)/has-bench
	$(BIN)/python benchmarks/soak.py

# torch goes in first and alone, so that no other package gets to choose its build.
%/has-torch: constraints.txt
	$(PYTHON) -m venv $*
	$*/bin/pip install -q $$(grep '^torch==' constraints.txt)
	@touch $@
.PRECIOUS: %/has-torch

extras-demo := butterfly,classic,fast
$(VENV)/has-demo $(VENV)/has-test $(VENV)/has-dev $(VENV)/has-bench: $(VENV)/has-%: $(VENV)/has-torch $(SETUP)
	$(BIN)/pip install -q -c constraints.txt -e '.[$(or $(extras-$*),$*)]'
	@touch $@

# A test is skipped if its package cannot be imported, so each of these venvs tries that first.
# The emulator has no wheel for some platforms, and then takes CMake and a C++ compiler to build.
$(ATARI)/has-atari: $(ATARI)/has-torch $(SETUP)
	$(ATARI)/bin/pip install -q -c constraints.txt -e '.[atari]' $(PYTEST)
	$(ATARI)/bin/python -c "import ale_py, multi_agent_ale_py"
	@touch $@

$(GYM)/has-gym: $(GYM)/has-torch $(SETUP)
	$(GYM)/bin/pip install -q -c constraints.txt -e '.[torchrl]' highway-env lbforaging rware matplotlib $(PYTEST)
	test/loopback $(GYM)/bin/python -c "import highway_env, lbforaging, rware"
	@touch $@

# RLlib pins an older Gymnasium.
$(RLLIB)/has-rllib: $(RLLIB)/has-torch $(SETUP)
	grep -v '^gymnasium==' constraints.txt > $(RLLIB)/constraints.txt
	$(RLLIB)/bin/pip install -q -c $(RLLIB)/constraints.txt -e . 'ray[rllib]' $(PYTEST)
	test/loopback $(RLLIB)/bin/python -c "import ray.rllib, tree"
	@touch $@

$(PEERS)/has-peers: $(PEERS)/has-torch
	$(PEERS)/bin/pip install -q pgx vmas envpool jaxmarl mctx
	@touch $@

# BenchMARL pins an older TorchRL, and asks for a torchvision that these tests do without.
$(BENCHMARL)/has-benchmarl: $(BENCHMARL)/has-torch $(SETUP)
	grep -v -e '^torchrl==' -e '^tensordict==' constraints.txt > $(BENCHMARL)/constraints.txt
	$(BENCHMARL)/bin/pip install -q -c $(BENCHMARL)/constraints.txt -e '.[butterfly,mpe]' \
		torchrl==0.11.1 tensordict==0.11.0 hydra-core $(PYTEST)
	$(BENCHMARL)/bin/pip install -q --no-deps -c constraints.txt benchmarl
	$(BENCHMARL)/bin/python -c "import benchmarl"
	@touch $@

# The lower ends of the ranges in pyproject.toml. This PettingZoo has the MPE tasks itself, and breaks on pymunk 7.
$(OLDEST)/has-oldest: $(OLDEST)/has-torch $(SETUP)
	$(OLDEST)/bin/pip install -q -e '.[butterfly,classic,video]' pettingzoo==1.24.4 gymnasium==1.0.0 numpy==1.26.4 \
		tensordict==0.11.0 'pymunk<7' box2d scipy hypothesis $(PYTEST)
	@touch $@
