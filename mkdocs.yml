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
  - index.md
  - data.md
  - custom_env.md
  - batched.md
  - spaces.md
  - infos.md
  - pixels.md
  - cli.md
  - vector.md
  - training.md
  - leagues.md
  - recurrent.md
  - recipes.md
  - examples.md
  - torchrl.md
  - migration.md
  - benchmarl.md
  - gymnasium.md
  - benchmarks.md
  - limits.md
  - api.md
  - architecture.md
  - contributing.md
