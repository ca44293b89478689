site_name: jaxlayers
theme:
  name: readthedocs
  highlightjs: false
validation:
  omitted_files: warn
  anchors: warn
nav:
  - Start: [index.md, migrating.md]
  - Layers: [reindexing.md, fused.md, messages.md, sparse.md, recommender.md, modules.md, images.md]
  - Host code: [loss.md, host_call.md, estimators.md]
  - Data: [loading.md, files.md, rows.md, rebatching.md, prefetching.md, recipes.md]
  - Scaling up: [hosts.md, gpu.md]
  - Reference: [benchmarks.md, api.md, architecture.md]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
            filters:
              - "!^_"
              - "^__call__$"
              # What a Stream offers to the other stages, and not to users.
              - "!^(lookahead|pause|runs_user_code)$"
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_source: false
