# In the checkout:  conda env create -f environment.yml && conda activate gpt2lab && gpt2lab lab
# cu12 brings CuPy and NVRTC as wheels, so no CUDA toolkit is needed. On a Mac it adds nothing. On another machine
# with no NVIDIA GPU, change cu12 to nvrtc to save a gigabyte.
name: gpt2lab
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11,<3.14
  - pip
  - pip:
      - -e .[cu12]
