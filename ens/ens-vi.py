"""The same as `ensbench eval vi`. For its flags: ipython -- ens/ens-vi.py -h"""

from ensbench.cli.main import run_ens_script

if __name__ == "__main__":
    run_ens_script("vi")
