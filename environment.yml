# The versions that ./run_all.sh test installs. In this directory: conda env create -f environment.yml
# For an NVIDIA card, then: pip install -e '.[cuda]' -c requirements.lock
name: gaitlib
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.14
  - immutables=0.21 # Snakemake requires it, and PyPI has no wheel for Python 3.14
  - pip
  - pip:
      - -c requirements.lock
      - -e .[test]
