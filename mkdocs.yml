site_name: gpuarrays
site_description: Huge microscopy slides as lazy dask pyramids, read and decoded on the GPU
use_directory_urls: false  # So the built pages also open straight from the disk.

nav:
  - Home: index.md
  - Concepts: concepts.md
  - Coming from other libraries: migrating.md
  - Changelog: CHANGELOG.md
  - Reading and writing:
      - Reading slides: reading.md
      - Formats: formats.md
      - Calibration and derived slides: calibration.md
      - Viewing: viewing.md
      - Saving and converting: converting.md
      - OME-Zarr: zarr.md
      - OME-TIFF: tiff.md
  - Analysis:
      - Analysing a slide: analysis.md
      - Finding nuclei: nuclei.md
      - Objects: segmentation.md
      - Outlines and annotations: shapes.md
      - Geometry: geometry.md
      - Two worked examples: examples.md
      - Coverage of SciPy and scikit-image: coverage.md
      - xarray and SpatialData: xarray.md
      - Your own kernels: kernels.md
  - Deep learning:
      - Patches and PyTorch: patches.md
      - NVIDIA DALI: dali.md
      - ONNX models: onnx.md
  - Running at scale:
      - Clusters: clusters.md
      - GPUDirect Storage: gds.md
      - Performance: performance.md
  - API reference:
      - Slides, viewing and writing: api/index.md
      - ndimage: api/ndimage.md
      - segmentation: api/segmentation.md
      - shapes: api/shapes.md
      - color: api/color.md
      - stats: api/stats.md
      - fft: api/fft.md
      - kernels: api/kernels.md
      - interop: api/interop.md
      - filesystem: api/filesystem.md
      - errors: api/errors.md
  - Contributing:
      - Development: development.md
      - Architecture: architecture.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  highlightjs: false  # It would come from another host. Pygments colours the code instead.
  navigation_depth: 3
extra_css: [style.css]

markdown_extensions:
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.superfences
  - toc:
      permalink: true

hooks: [scripts/manual.py]
watch: [gpuarrays, README.md, CHANGELOG.md]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [scripts/manual.py:Docstrings]
            docstring_style: numpy
            docstring_section_style: list
            docstring_options:
              warn_missing_types: false
            filters: ["!^_", "^__call__$"]
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            line_length: 80
            show_root_heading: true
            show_root_members_full_path: true
            show_attribute_values: false
            show_bases: false
            show_source: false
