"""The same as `ensbench eval fge`. For its flags: ipython -- ens/ens-fge.py -h"""

from ensbench.cli.main import run_ens_script

if __name__ == "__main__":
    run_ens_script("fge")
