"""The same as `ensbench eval bnnlr`. For its flags: ipython -- ens/ens-bnnlr.py -h"""

from ensbench.cli.main import run_ens_script

if __name__ == "__main__":
    run_ens_script("bnnlr")
