"""The plain way to do each job, with torch and transformers alone. Each yields after a unit of its work."""

import copy
from contextlib import ExitStack, suppress

import torch
from torch import nn


class Caught(Exception):
    pass


def block_by_block(module, windows, device, watched, record, change):
    """As the pruning papers' code goes: a window at a time, and each block run once to watch and once to go on."""
    blocks, hidden, settings = module.model.layers, [], {}

    def catch(_, args, kwargs):
        hidden.append(args[0])
        settings.update(kwargs)
        raise Caught

    module.model.embed_tokens.to(device)
    module.model.rotary_emb.to(device)
    with blocks[0].register_forward_pre_hook(catch, with_kwargs=True):
        for window in windows:
            with suppress(Caught):
                module.model(window[None].to(device), use_cache=False)
    for block in blocks:
        sums = {layer: {} for layer in watched(block.to(device))}

        def watch(layer, args, output, sums=sums):
            for name, part in record(args[0][0].float(), output[0].float()).items():
                sums[layer][name] = sums[layer].get(name, 0) + part

        with ExitStack() as hooks:
            for layer in sums:
                hooks.enter_context(layer.register_forward_hook(watch))
            for each in hidden:
                block(each, **settings)
        for layer in sums:
            change(block, layer, **sums[layer])
        for place, each in enumerate(hidden):
            hidden[place] = block(each, **settings)
        block.cpu()
        yield 1


def linears(block):
    return [each for each in block.modules() if isinstance(each, nn.Linear)]


def wanda(module, windows, device, sparsity):
    def change(block, layer, squares):
        order = (layer.weight.abs() * squares.sqrt()).argsort(dim=1, stable=True)
        layer.weight.scatter_(1, order[:, : int(order.shape[1] * sparsity)], 0)

    return block_by_block(module, windows, device, linears, lambda x, _: {"squares": x.square().sum(0)}, change)


def swept(module, windows, device, rule):
    """`rule(part, local)` sees 128 columns, and gives the function that says what each of them becomes."""

    def change(block, layer, hessian):
        hessian.diagonal().add_(0.01 * hessian.diagonal().mean())
        u = torch.linalg.cholesky(torch.cholesky_inverse(torch.linalg.cholesky(hessian)), upper=True)
        w = layer.weight.float()
        for start in range(0, w.shape[1], 128):
            span = slice(start, start + 128)
            part, local = w[:, span], u[span, span]
            final, errors = rule(part, local), torch.empty_like(part)
            for column in range(part.shape[1]):
                values = final(column)
                errors[:, column] = (part[:, column] - values) / local[column, column]
                part[:, column:] -= errors[:, column].outer(local[column, column:])
                part[:, column] = values
            w[:, span.stop :] -= errors @ u[span, span.stop :]
        layer.weight.copy_(w)

    return block_by_block(module, windows, device, linears, lambda x, _: {"hessian": x.T @ x}, change)


def sparsegpt(module, windows, device, sparsity):
    def rule(part, local):
        saliency = (part / local.diagonal()).square()
        kept = saliency > saliency.flatten().sort().values[int(saliency.numel() * sparsity) - 1]
        return lambda column: part[:, column] * kept[:, column]

    return swept(module, windows, device, rule)


def gptq(module, windows, device):
    """It does less than prunelab: one step for a group, where that tries 16."""

    def rule(part, local):
        step = part.abs().amax(1) / 7.5
        return lambda column: (part[:, column] / step).round().clamp(-8, 7) * step

    return swept(module, windows, device, rule)


def reconstruct(module, windows, device, sparsity):
    """Forward selection and least squares. It does less than prunelab: no swaps, and no weighing by the head."""

    def change(block, layer, gram, cross):
        gram.diagonal().add_(1e-4 * gram.diagonal().mean())
        table, size, kept = torch.cat([gram, cross], 1), len(gram), []
        for _ in range(round(size * (1 - sparsity))):
            worth = table[:, size:].square().sum(1) / table.diagonal()
            worth[kept] = -1
            kept.append(best := int(worth.argmax()))
            table.addr_(table[best, :size] / table[best, best], table[best].clone(), alpha=-1)
        for each in (block.mlp.gate_proj, block.mlp.up_proj):
            each.weight.data = each.weight[kept]
        layer.weight.data = torch.linalg.solve(gram[kept][:, kept], cross[kept]).T.to(layer.weight.dtype)

    def record(x, y):
        return {"gram": (x.T @ x).double(), "cross": (x.T @ y).double()}

    return block_by_block(module, windows, device, lambda block: [block.mlp.down_proj], record, change)


def probe(module, tokenizer, questions, stops, budget, scores, batch_size=8):
    """`questions` have a prompt, a second prompt and the first continued by each option. Adds to `scores`."""

    def encoded(texts, side):
        rows = tokenizer(texts, add_special_tokens=False, padding=True, padding_side=side, return_tensors="pt")
        return {name: rows[name].to(module.device) for name in ("input_ids", "attention_mask")}

    options = {"max_new_tokens": budget, "eos_token_id": stops}
    for start in range(0, len(questions), batch_size):
        prompts, listed, wholes = map(list, zip(*questions[start : start + batch_size], strict=True))
        for prompt, texts in zip(prompts, wholes, strict=True):
            rows, first = encoded(texts, "right"), len(tokenizer(prompt, add_special_tokens=False)["input_ids"])
            logits = module(**rows, logits_to_keep=rows["input_ids"].shape[1] - first + 1).logits[:, :-1].float()
            own = logits.log_softmax(-1).gather(-1, rows["input_ids"][:, first:, None])[..., 0]
            scores += (own * rows["attention_mask"][:, first:]).sum(1).tolist()
        module.generate(**encoded(prompts + listed, "left"), do_sample=False, **options)
        rows = encoded(prompts, "left")
        module.generate(**rows, do_sample=False, num_beams=5, num_return_sequences=5, **options)
        module.generate(**rows, do_sample=True, top_p=0.95, top_k=0, num_return_sequences=10, **options)
        yield len(prompts)


def search(module, layers, selections, pixels, labels, accuracies, batch_size=256):
    """Copy, cut and evaluate. `layers` names the two layers of each MLP. Adds to `accuracies`."""
    for selection in selections:
        twin = copy.deepcopy(module)
        for names, kept in zip(layers, selection, strict=True):
            (first, second), kept = map(twin.get_submodule, names), torch.as_tensor(kept, device=pixels.device)
            first.weight.data, first.bias.data = first.weight[kept], first.bias[kept]
            second.weight.data = second.weight[:, kept]
        said = torch.cat([twin(batch).logits.argmax(1) for batch in pixels.split(batch_size)])
        accuracies.append(float((said == labels).float().mean()))
        yield 1
