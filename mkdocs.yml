site_name: fnunsup
site_dir: out/site
use_directory_urls: false # so that links work without a server
hooks: [docs/_site.py] # adds the API reference, the notebooks and the navigation
exclude_docs: |
  _*.py
  __pycache__/

not_in_nav: /reference/ # a package's page links to its modules

theme:
  name: readthedocs # its side bar lists every page
  highlightjs: false # it would be fetched from the network
  navigation_depth: 2

extra_css: [docs/site.css]

validation:
  anchors: warn

markdown_extensions:
  - pymdownx.superfences
  - pymdownx.highlight: { noclasses: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/_site.py:FenceExamples]
            # Docstrings describe several arguments on one line, as in "wrt, gradient: ...".
            docstring_options: { warnings: false }
            docstring_section_style: list
            show_root_heading: true
            show_root_full_path: false
            show_if_no_docstring: true
            show_source: false
            show_labels: false
            separate_signature: true
            show_signature_annotations: true
            line_length: 100
            members_order: source
            filters: ["!^_"]
