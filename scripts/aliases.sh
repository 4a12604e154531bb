# python_ddp1 to python_ddp16: plain torchrun, with no pinning, freezing or log.
# Source this file from ~/.bashrc or ~/.zshrc.
for _tpython_ranks in 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16; do
    alias "python_ddp$_tpython_ranks=python -m torch.distributed.run --nproc_per_node=$_tpython_ranks --nnodes=1 --rdzv_backend=c10d --rdzv_endpoint=localhost:0 --"
done
unset _tpython_ranks
