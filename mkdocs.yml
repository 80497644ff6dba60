site_name: marlenv
theme: readthedocs
validation:
  omitted_files: warn
  anchors: warn
markdown_extensions: [tables]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            filters: ["!^_"]
nav:
  - Start here:
      - index.md
      - using.md
      - data.md
  - Envs:
      - vector.md
      - fast.md
      - custom_env.md
      - batched.md
      - pixels.md
      - cli.md
      - watching.md
  - Learning:
      - training.md
      - off_policy.md
      - scaling.md
      - leagues.md
      - recurrent.md
      - snapshots.md
      - examples.md
  - Other libraries:
      - torchrl.md
      - other_envs.md
      - openspiel.md
  - Reference:
      - glossary.md
      - rules.md
      - limits.md
      - api.md
      - benchmarks.md
      - upgrading.md
      - architecture.md
