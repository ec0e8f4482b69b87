"""The same as `ensbench eval deepens`. For its flags: ipython -- ens/ens-deepens.py -h"""

from ensbench.cli.main import run_ens_script

if __name__ == "__main__":
    run_ens_script("deepens")
