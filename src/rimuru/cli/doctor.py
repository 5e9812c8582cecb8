"""`rimuru doctor`: what this machine offers, and what to change."""

import argparse

from rimuru.cli import engine_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    engine_flags.add_engine_values(
        parser.add_argument_group("engine", argument_default=argparse.SUPPRESS), ["device"]
    )


def run(args: argparse.Namespace) -> int:
    from rimuru.doctor.checks import examine
    from rimuru.doctor.report import Host, report

    device, host = engine_flags.engine_config(args).device, Host.read()
    findings = examine(device)
    print(report(findings, host))
    return 1 if findings.obstacles else 0
