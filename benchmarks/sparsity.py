"""LeNet-5 on all of Fashion-MNIST at 98% sparsity, after 6 dense and 6 pruning epochs."""

from benchmarks.common import finished, from_baseline
from compress.reporting.tables import report_text

if __name__ == "__main__":
    agp = {"prune": {"sparsity": 0.98, "ramp": "cubic", "scope": "global"}, "end": "60%", "every": "20 steps"}
    print(report_text(finished("lenet5-98", from_baseline("lenet5", 6, agp))))
