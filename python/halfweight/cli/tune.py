from halfweight import _native
from halfweight.base.progress import progress_bars
from halfweight.cli.display import print_json, print_table
from halfweight.cli.options import EngineFlags, Json, SourceFlags


def _value(setting: int) -> str:
    return "unlimited" if setting == 2**31 - 1 else str(setting)


def tune(*, source: SourceFlags, engine: EngineFlags, json: Json = False) -> None:
    """Profile a model's kernels on this GPU, for all later runs."""
    options, weights = engine.native(), source.resolve()
    with progress_bars() as progress:
        report = _native.tune(weights, options, progress)
    if json:
        print_json(report)
        return

    print(f"Device: {report.device_name}\n")
    rows = [
        [
            row.subject,
            "attention_splits" if row.setting == "wave_items" else row.setting,  # JSON keeps its documented name.
            _value(row.built_in),
            _value(row.tuned),
            f"{row.built_in_loss:.1%}",
            f"{row.tuned_loss:.1%}",
        ]
        for row in report.choices
    ]
    print_table(["for", "setting", "built-in", "tuned", "built-in loss", "tuned loss"], rows)
    print("\nA loss is how much slower a choice is than the best one, in its worst case.")
    print(f"Tuned in {report.seconds:.1f} s, and saved in {report.table}")
