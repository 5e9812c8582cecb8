"""Measures a study of docs/policies.md on a GPU, then prints its table and draws its plot.

python -m benchmarks.studies STUDY... [--dataset sharegpt.json --tokenizer NAME] [--results FOLDER]

A run whose result is already in the folder is not repeated, so a study can be resumed, or drawn elsewhere.
"""

import argparse
from pathlib import Path

from benchmarks.studies import ablation, burst, rates, tide
from benchmarks.studies.runs import Lab

STUDIES = {"tide": tide.study, "burst": burst.study, "ablation": ablation.study, "rates": rates.study}

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("studies", nargs="+", choices=STUDIES)
parser.add_argument("--results", type=Path, default=Path("build/results"))
parser.add_argument("--dataset", help="a ShareGPT file; every study but tide needs one")
parser.add_argument(
    "--tokenizer", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="counts its tokens"
)
args = parser.parse_args()
if args.dataset is None and set(args.studies) != {"tide"}:
    parser.error("give --dataset, a ShareGPT file")
args.results.mkdir(parents=True, exist_ok=True)
for name in args.studies:
    STUDIES[name](Lab(args.results, args.dataset, args.tokenizer))
