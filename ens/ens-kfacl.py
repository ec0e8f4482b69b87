"""The same as `ensbench eval kfacl`. For its flags: ipython -- ens/ens-kfacl.py -h"""

from ensbench.cli.main import run_ens_script

if __name__ == "__main__":
    run_ens_script("kfacl")
