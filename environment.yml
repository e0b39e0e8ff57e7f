# conda env create -f environment.yml && conda activate knaplab && knaplab
name: knaplab
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11,<3.14
  - anywidget>=0.9.18
  - beautifulsoup4>=4.13
  - cloudpickle>=3.0
  - huggingface_hub>=0.34
  - ipykernel>=6.29
  - ipywidgets>=8.1
  - jupyterlab>=4.2
  - matplotlib-base>=3.8
  # We use numba's private API, so check each new release first.
  - numba>=0.61,<0.69
  - numpy>=2.0
  - openpyxl>=3.1
  - pandas>=2.2
  - plotly>=6.0
  - psutil>=6.0
  - scipy>=1.15
  - tqdm>=4.66
  - voila>=0.5.11
  - pip
  - pip:
      - --editable .
