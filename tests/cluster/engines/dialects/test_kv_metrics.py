import pytest

from cluster.engines.dialects.kv_metrics import KvReading, parse_kv_metrics

BLOCKS = 'vllm:cache_config_info{block_size="16",engine="0",num_cpu_blocks="None",num_gpu_blocks="100"} 1.0'
USE = 'vllm:kv_cache_usage_perc{engine="0",model_name="a b"} %s'


@pytest.mark.parametrize(
    ("lines", "reading"),
    [
        ([BLOCKS, "# HELP vllm:kv_cache_usage_perc 1 means full.", USE % 0.25], KvReading(1600, 0.25)),
        ([BLOCKS.replace("engine=", 'kv_cache_size_tokens="900",engine=')], KvReading(900)),
        ([BLOCKS, BLOCKS, USE % 0.25, USE % 0.75], KvReading(3200, 0.5)),
        (["vllm:gpu_cache_usage_perc 5e-05"], KvReading(None, 5e-5)),
        ([BLOCKS.replace("100", "None"), USE % "NaN", USE % -1], KvReading()),
        ([BLOCKS.replace("100", "9" * 12), USE % 7], KvReading(None, 1)),
        (["<html>Not found</html>"], KvReading()),
    ],
)
def test_it_reads_only_what_makes_sense(lines, reading):
    assert parse_kv_metrics("\n".join(lines).encode()) == reading
