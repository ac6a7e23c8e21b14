"""One capture of a model's graph, which serves channel groups, folding and quantizer placement."""
