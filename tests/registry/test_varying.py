import pytest

from orchestrator.registry.overrides import parse_variants


@pytest.mark.parametrize(
    ("given", "values"),
    [
        (["ubatch_size=256, 1K"], ["256", "1K"]),
        (["ubatch_size=256,512", "ubatch_size=1K"], ["256", "512", "1K"]),
        (["extra_args=-ts 3,1"], ["-ts 3,1"]),
        (["extra_args=-ot a=CPU,b=CPU,--swa-full"], ["-ot a=CPU,b=CPU", "--swa-full"]),
        (["extra_args=,--swa-full"], [None, "--swa-full"]),
        (["extra_args=--x a,-b", "extra_args=-ts 1,1"], ["--x a,-b", "-ts 1,1"]),
        (['extra_args=["-ts", "3,1"],[]'], [["-ts", "3,1"], []]),
        (['speculative=off,{method = "ngram", tokens = 4}'], ["off", {"method": "ngram", "tokens": 4}]),
        (["system_prompt=Be brief, please.", "system_prompt="], ["Be brief, please.", None]),
    ],
)
def test_values_are_split_only_where_one_ends(given, values):
    assert [value for variant in parse_variants(given) for value in variant.values()] == values


def test_several_keys_make_a_grid():
    assert [tuple(variant.values()) for variant in parse_variants(["a=1,2", "b=3,4"])] == [
        *(("1", "3"), ("1", "4"), ("2", "3"), ("2", "4"))
    ]
