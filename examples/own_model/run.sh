#!/bin/sh
# Run in this folder, with carom's environment active.
set -e

python train.py

# How robust is the product against an attacker who has its weights?
carom audit --model "networks.py:product(weights=product.safetensors)" --mean 0.5 --std 0.25 \
    --data shapes --eps 2/255 4/255 8/255 16/255 --out runs/audit

# How much of that can an attacker do who has only a lookalike?
carom run --attack NGI-MI --eps 16/255 --data shapes --out runs/transfer --mean 0.5 --std 0.25 \
    --surrogate "networks.py:lookalike(weights=lookalike.safetensors)" \
    --victim "networks.py:product(weights=product.safetensors)"

# The same images against the product behind JPEG compression.
carom evaluate runs/transfer --victim "jpeg(quality=50)+networks.py:product(weights=product.safetensors)"

# What random noise does within the same budget.
carom run --attack Noise --eps 16/255 --data shapes --out runs/noise --mean 0.5 --std 0.25 \
    --surrogate "networks.py:lookalike(weights=lookalike.safetensors)" \
    --victim "networks.py:product(weights=product.safetensors)"
