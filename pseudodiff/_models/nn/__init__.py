"""Components shared by the joint and gene models: layers, diffusion, the readout and stratified sampling."""
