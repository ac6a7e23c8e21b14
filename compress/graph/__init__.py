"""Graph capture with torch.fx. One capture serves channel coupling, batch norm folding and quantizer placement."""
