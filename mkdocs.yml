site_name: marlenv
theme: readthedocs
use_directory_urls: false # So that the site can be read from disk.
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
  - The common path:
      - index.md
      - using.md
      - data.md
      - training.md
      - snapshots.md
      - watching.md
      - examples.md
  - Going further:
      - custom_env.md
      - vector.md
      - fast.md
      - leagues.md
      - torchrl.md
      - other_envs.md
  - Looking things up:
      - api.md
      - benchmarks.md
      - limits.md
      - rules.md
      - upgrading.md
      - architecture.md
