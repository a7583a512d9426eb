name: gpuarrays
display_name: gpuarrays
contributions:
  commands:
    - id: gpuarrays.get_reader
      title: Open a slide or a volume lazily
      python_name: gpuarrays.viewer.napari:get_reader
  readers:
    - command: gpuarrays.get_reader
      accepts_directories: true
      filename_patterns: [
        "*.svs", "*.ndpi", "*.scn", "*.qptiff", "*.bif", "*.mrxs", "*.vms", "*.vmu", "*.czi",
        "*.tif", "*.tiff", "*.btf", "*.tf2", "*.tf8", "*.lsm", "*.stk", "*.companion.ome", "*.dcm",
        "*.zarr", "*.zarr/*", "*.ozx", "*.zarr.zip", "*.nrrd", "*.nhdr", "*.mha", "*.mhd",
      ]
