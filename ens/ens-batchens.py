"""The same as `ensbench eval batchens`. For its flags: ipython -- ens/ens-batchens.py -h"""

from ensbench.cli.main import run_ens_script

if __name__ == "__main__":
    run_ens_script("batchens")
