"""Converts to files with Suture, then loads them with psql: psql_copy.py WORKLOAD OUTPUT URL SCRIPT."""

import subprocess
import sys

if __name__ == "__main__":
    workload, output, url, script = sys.argv[1:]
    flags = ["--rules", f"{workload}/rules.json", f"{workload}/inputs", "--output-folder", output]
    subprocess.run([sys.executable, "-m", "suture", "run", "map", *flags], check=True)
    subprocess.run(["psql", "-X", "-1", "-v", "ON_ERROR_STOP=1", "-f", script, url], cwd=output, check=True)
