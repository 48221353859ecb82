"""The formats that are one file: consolidated and safetensors."""
