"""The same as `ensbench eval dropout`. For its flags: ipython -- ens/ens-dropout.py -h"""

from ensbench.cli.main import run_ens_script

if __name__ == "__main__":
    run_ens_script("dropout")
