"""The same as `ensbench eval onenet`. For its flags: ipython -- ens/ens-onenet.py -h"""

from ensbench.cli.main import run_ens_script

if __name__ == "__main__":
    run_ens_script("onenet")
