"""What Transformers, its Trainer and PEFT expect of a quantized model. Only `config` needs Transformers."""
