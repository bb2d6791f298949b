# EXECUTE_NOTEBOOKS=false skips the notebooks' training.
site_name: jaxmarl_gp
theme: material
use_directory_urls: false  # so that site/index.html opens without a server

# The root is the source directory, so links resolve as they do in the repository.
docs_dir: .
site_dir: site
exclude_docs: |
  /*
  !/README.md
  !/CHANGELOG.md
  !/docs/
  !/notebooks/
  !/assets/
  !/search/

strict: true
validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn

markdown_extensions:
  - pymdownx.superfences

plugins:
  - search
  - same-dir
  - mkdocs-jupyter:
      include: ["*.ipynb"]
      execute: !ENV [EXECUTE_NOTEBOOKS, true]
      allow_errors: false
      cache: false  # its key ignores the package's source
  - mkdocstrings:
      handlers:
        python:
          options:
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            show_root_heading: true
            show_source: false

nav:
  - README.md
  - Guides:
      - docs/training.md
      - docs/cpt.md
      - docs/own-simulator.md
      - docs/multi-agent.md
      - docs/logs.md
      - docs/rig.md
      - docs/control.md
      - docs/identification.md
      - docs/export.md
      - docs/teams.md
      - docs/mlpr.md
      - docs/sweeps.md
      - docs/gp.md
      - docs/plots.md
      - docs/troubleshooting.md
  - Notebooks:
      - notebooks/posteriors.ipynb
      - notebooks/sweep.ipynb
      - notebooks/partition.ipynb
      - notebooks/free-run.ipynb
  - Measurements:
      - docs/tasks.md
      - docs/results.md
      - docs/speed.md
      - docs/claims.md
  - Design:
      - docs/architecture.md
      - docs/equations.md
      - docs/format.md
  - API reference:
      - docs/api/training.md
      - docs/api/learners.md
      - docs/api/tasks.md
      - docs/api/models.md
      - docs/api/gp.md
      - docs/api/plots.md
  - CHANGELOG.md
