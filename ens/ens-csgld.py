"""The same as `ensbench eval csgld`. For its flags: ipython -- ens/ens-csgld.py -h"""

from ensbench.cli.main import run_ens_script

if __name__ == "__main__":
    run_ens_script("csgld")
