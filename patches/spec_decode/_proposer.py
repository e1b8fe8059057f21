"""MTP's proposer from 0.20.2rc1 to 0.30.0rc2."""

BASE_PROPOSER = "vllm_ascend.spec_decode.llm_base_proposer:AscendSpecDecodeBaseProposer"
