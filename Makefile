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

# The tests start hundreds of processes, and each would otherwise compile the package again.
unexport PYTHONDONTWRITEBYTECODE
export SDL_VIDEODRIVER ?= dummy

.PHONY: demo test test-atari test-benchmarl test-examples test-faults test-gym test-model test-oldest test-ray test-rllib
.PHONY: test-twins lint docs bench bench-gym bench-peers soak

demo: $(VENV)/has-demo
	$(BIN)/marlenv rollout tictactoe_v3 --steps 10000
	$(BIN)/marlenv rollout fast/tictactoe_v3 --steps 1000 --envs 4096
	$(BIN)/marlenv rollout pistonball_v6 n_pistons=21 --steps 50

RAY_TESTS := test/pool/test_ray.py test/model/test_drawn_runs_on_ray.py
FAULT_TESTS := test/model/test_drawn_runs.py test/pool/test_faults.py test/pool/test_interrupts.py \
	test/collect/workers/test_faults_in_workers.py test/collect/workers/test_killed_parent.py test/train/test_broken_off_calls.py \
	test/collect/saving/test_interrupted_load.py test/collect/saving/test_resume.py

test: $(VENV)/has-test
	$(BIN)/pytest -q -n 2 --dist worksteal \
		$(addprefix --ignore ,$(FAULT_TESTS) $(RAY_TESTS) test/examples test/interop/test_benchmarl.py)

test-faults: $(VENV)/has-test
	$(BIN)/pytest -q -n 2 --dist worksteal $(FAULT_TESTS)

test-examples: $(VENV)/has-test
	$(BIN)/pytest -q -n 2 --dist worksteal test/examples

test-ray: $(VENV)/has-test
	test/loopback $(BIN)/pytest -q $(RAY_TESTS)

test-twins: $(VENV)/has-test
	TWIN_STEPS=100000 $(BIN)/pytest -q -n 2 --dist worksteal --timeout 0 -rP --show-capture stdout \
		test/fast -k "equals_its_task or equals_the_plain_task"

MODEL_EFFORT ?= 30
test-model: $(VENV)/has-test
	MODEL_EFFORT=$(MODEL_EFFORT) $(BIN)/pytest -q -n 2 --dist worksteal --timeout 0 test/model

test-atari: $(ATARI)/has-atari
	$(ATARI)/bin/python -c "import ale_py, multi_agent_ale_py"
	$(ATARI)/bin/pytest -q test/envs/tasks/test_atari.py

test-gym: $(GYM)/has-gym
	test/loopback $(GYM)/bin/python -c "import highway_env, lbforaging, rware"
	test/loopback $(GYM)/bin/pytest -q test/envs/other/test_real_gym.py test/examples/test_foraging_example.py

test-rllib: $(RLLIB)/has-rllib
	test/loopback $(RLLIB)/bin/python -c "import ray.rllib, tree"
	test/loopback $(RLLIB)/bin/pytest -q test/envs/other/test_real_rllib.py

test-benchmarl: $(BENCHMARL)/has-benchmarl
	$(BENCHMARL)/bin/python -c "import benchmarl"
	$(BENCHMARL)/bin/pytest -q -n 2 test/interop/test_benchmarl.py test/interop/test_torchrl_*.py

test-oldest: $(OLDEST)/has-oldest
	$(OLDEST)/bin/pytest -q -n 2 $(foreach name,\
		assumptions batched_rules cli collector drawn_envs groups infos lives policies rollout spaces starts stock_tasks tasks vector,\
		$(shell find test -name test_$(name).py))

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
	PEERS_PYTHON=$(PEERS)/bin/python $(BIN)/python benchmarks/run.py twins with_policy cards search $(ARGS)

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

# The emulator has no wheel for some platforms, and then takes CMake and a C++ compiler to build.
$(ATARI)/has-atari: $(ATARI)/has-torch $(SETUP)
	$(ATARI)/bin/pip install -q -c constraints.txt -e '.[atari]' pytest pytest-timeout
	@touch $@

$(GYM)/has-gym: $(GYM)/has-torch $(SETUP)
	$(GYM)/bin/pip install -q -c constraints.txt -e '.[torchrl]' highway-env lbforaging rware matplotlib pytest pytest-timeout
	@touch $@

# RLlib pins an older Gymnasium.
$(RLLIB)/has-rllib: $(RLLIB)/has-torch $(SETUP)
	grep -v '^gymnasium==' constraints.txt > $(RLLIB)/constraints.txt
	$(RLLIB)/bin/pip install -q -c $(RLLIB)/constraints.txt -e . 'ray[rllib]' pytest pytest-timeout
	@touch $@

$(PEERS)/has-peers: $(PEERS)/has-torch
	$(PEERS)/bin/pip install -q pgx vmas envpool jaxmarl mctx
	@touch $@

# BenchMARL pins an older TorchRL, and asks for a torchvision that these tests do without.
$(BENCHMARL)/has-benchmarl: $(BENCHMARL)/has-torch $(SETUP)
	grep -v -e '^torchrl==' -e '^tensordict==' constraints.txt > $(BENCHMARL)/constraints.txt
	$(BENCHMARL)/bin/pip install -q -c $(BENCHMARL)/constraints.txt -e '.[butterfly,mpe]' \
		torchrl==0.11.1 tensordict==0.11.0 hydra-core pytest pytest-timeout pytest-xdist
	$(BENCHMARL)/bin/pip install -q --no-deps -c constraints.txt benchmarl
	@touch $@

# The lower ends of the ranges in pyproject.toml. This PettingZoo has the MPE tasks itself, and breaks on pymunk 7.
$(OLDEST)/has-oldest: $(OLDEST)/has-torch $(SETUP)
	$(OLDEST)/bin/pip install -q -e '.[butterfly,classic,video]' pettingzoo==1.24.4 gymnasium==1.0.0 numpy==1.26.4 \
		tensordict==0.11.0 'pymunk<7' box2d scipy hypothesis pytest pytest-timeout pytest-xdist
	@touch $@
