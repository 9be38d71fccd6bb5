site_name: dpjax
site_description: Exact, fast data-parallel training for JAX
strict: true
watch: [dpjax]
exclude_docs: "*.py*"
extra_css: [style.css]

nav:
  - Tutorial: tutorial.md
  - Overview: index.md
  - Moving to dpjax: migrating.md
  - Guide:
      - training.md
      - losses.md
      - models.md
      - data.md
      - collectives.md
      - sparse.md
      - communication.md
      - sharding.md
      - fine-tuning.md
      - post-training.md
      - recipes.md
      - language-model.md
  - Running:
      - jobs.md
      - faults.md
      - checkpoints.md
      - monitoring.md
  - Reference:
      - api.md
      - performance.md
      - benchmarks.md
      - architecture.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  highlightjs: false  # It would be loaded from another host.
  navigation_depth: 3

markdown_extensions:
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/_doctests.py]
            filters: public
            merge_init_into_class: true
            separate_signature: true
            line_length: 80
            show_bases: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            docstring_section_style: list
