"""A small Llama and a tokenizer for it, which need no download and only transformers."""

import tokenizers
import torch
import transformers as hf


def new_llama(width, vocabulary, heads=4, **options):
    torch.manual_seed(0)
    config = hf.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=4,
        num_attention_heads=heads,
        num_key_value_heads=2,
        pad_token_id=0,
        eos_token_id=1,
        bos_token_id=None,
        **options,
    )
    return hf.LlamaForCausalLM(config).eval()  # As from_pretrained leaves it.


def tokenizer_of(words, unknown, **options):
    """``words`` begin with "<pad>" and "<eos>"."""
    model = tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, unknown)
    inner = tokenizers.Tokenizer(model)
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=inner,
        pad_token="<pad>",
        eos_token="<eos>",
        model_input_names=["input_ids", "attention_mask"],
        **options,
    )
