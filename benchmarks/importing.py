"""What `import netwrap` adds to importing torch and scikit-learn."""

import compileall
import statistics
import subprocess
import sys

SCRIPT = """
import time, torch, sklearn
start = time.perf_counter()
import netwrap
print(time.perf_counter() - start)
"""

if __name__ == "__main__":
    compileall.compile_dir("netwrap", quiet=1)  # as pip does when it installs
    seconds = [float(subprocess.check_output([sys.executable, "-c", SCRIPT])) for _ in range(5)]
    print(f"import netwrap adds {statistics.median(seconds) * 1000:.0f} ms (median of 5)")
