"""The same as `ensbench eval sse`. For its flags: ipython -- ens/ens-sse.py -h"""

from ensbench.cli.main import run_ens_script

if __name__ == "__main__":
    run_ens_script("sse")
