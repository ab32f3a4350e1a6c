site_name: attnmux
site_description: The attention layer of an LLM inference engine, without the engine
use_directory_urls: false # The site then also works from a folder, without a server.
theme:
  name: readthedocs
  navigation_depth: 3
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
validation:
  anchors: warn
  unrecognized_links: warn

nav:
  - Overview: index.md
  - Using it:
      - tutorial.md
      - engine.md
      - concepts.md
      - cache.md
      - saving.md
      - long-context.md
      - sparse.md
      - star.md
      - transformers.md
      - porting.md
  - Reference:
      - api.md
      - support.md
      - performance.md
  - Extending it:
      - backends.md
      - architecture.md
      - hopper.md
      - contributing.md

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_section_style: list
            docstring_options:
              warn_unknown_params: false # Pydantic's fields are arguments that no signature shows.
              warn_missing_types: false
            filters: ["!^_", "!^model_config$"]
            heading_level: 3
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
