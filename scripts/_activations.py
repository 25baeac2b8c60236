"""The activations of distilgpt2 on a text, for the study of sparse features and its benchmark."""

import torch
from transformers import AutoModel, AutoTokenizer

NAME, LAYERS, WINDOW = "distilbert/distilgpt2", 3, 128


class Reader:
    """Runs the first half of the model on windows of a text."""

    def __init__(self, path, device):
        self.tokenizer = AutoTokenizer.from_pretrained(NAME)
        self.tokens = torch.tensor(self.tokenizer(path.read_text(encoding="utf-8"), verbose=False).input_ids)
        self.model = AutoModel.from_pretrained(NAME).to(device)
        self.model.h, self.model.ln_f = self.model.h[:LAYERS], torch.nn.Identity()

    @torch.no_grad()
    def read(self, starts):
        """The residual stream at each token of the windows that begin at `starts`, and the tokens' places in the text.

        A window's first token is left out: its activation is many times longer than any other, whatever the token.
        """
        places = starts[:, None] + torch.arange(WINDOW + 1)
        parts = [self.model(ids.to(self.model.device), use_cache=False)[0] for ids in self.tokens[places].split(8)]
        return torch.cat([part[:, 1:].flatten(0, 1) for part in parts]), places[:, 1:].flatten()
