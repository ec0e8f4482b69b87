"""The same as `ensbench eval swag`. For its flags: ipython -- ens/ens-swag.py -h"""

from ensbench.cli.main import run_ens_script

if __name__ == "__main__":
    run_ens_script("swag")
