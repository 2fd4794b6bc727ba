"""Run GPT-2 with neither PyTorch nor JAX. Downloads 350 MB."""

from triptych import load

gpt2 = load("distilbert/distilgpt2", impl="numpy")
prompt = "The best way to learn a language is"
print("greedy: ", prompt + gpt2.generate(prompt)[0])
print("4 beams:", prompt + gpt2.generate(prompt, num_beams=4, no_repeat_ngram_size=2)[0])
print("sampled:", prompt + gpt2.generate(prompt, top_p=0.9, seed=1)[0])
