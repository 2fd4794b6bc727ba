"""Find out why the paper's base model does not have the 44,140,544 of torch.nn.Transformer()."""

from triptych import count

result = count("base", expect=44_140_544)
print(f"base has {result.parameters.total:,} parameters. It would have 44,140,544:")
for conventions in result.explanations:
    print(" -", " and ".join(convention.description for convention in conventions))
