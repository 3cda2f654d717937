"""The answer of `linproof results`, and the reader of nccl-tests's output."""
