"""Weights packed to 8 bits or fewer: AWQ, GPTQ and QServe."""
