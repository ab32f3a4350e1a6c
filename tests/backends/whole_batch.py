"""A backend in torch whose one kernel takes the whole batch, and which can opt into every part of that seam."""

import torch

from attnmux.plugin import AttentionBackend, BatchKernel, Keys

LIMITS = {torch.float8_e4m3fn: (-448, 448), torch.int8: (-128, 127)}


def convert(x, dtype):
    x = x.clamp(*LIMITS[dtype]) if dtype in LIMITS else x
    return (x.round() if dtype == torch.int8 else x).to(dtype)


class WholeKernel(BatchKernel):
    """Gives each token the logits and values of all its segments, and takes one softmax over them."""

    def plan(self, groups, step, num_tokens, steady):
        self.groups, self.num_tokens, self.keys, self.masks = groups, num_tokens, [], []
        first_row = step.row_range(self.params.input_type)[0]
        for group in groups:
            keys = Keys(self.params, self.device)
            keys.plan(group.segments, step, from_inputs=self.reads_inputs)
            self.keys.append(keys)
            self.masks.append(group.segments.mask_layout(step.rows, first_row))

    def run(self, operands):
        inputs = operands.inputs
        assert len(operands.q) == len(operands.out) == self.num_tokens > 0
        if operands.slots is not None:
            self.store(inputs.k, inputs.k_pool, inputs.k_scale, operands.slots)
            self.store(inputs.v, inputs.v_pool, inputs.v_scale, operands.slots)
        heads, size = operands.out.shape[1:]
        logits = [[torch.zeros(heads, 0)] for _ in range(self.num_tokens)]
        values = [[torch.zeros(0, heads, size)] for _ in range(self.num_tokens)]
        for group, keys, mask_layout in zip(self.groups, self.keys, self.masks, strict=True):
            q, q_pe = (operands.sink_q, operands.sink_q_pe) if group.sink_queries else (operands.q, inputs.q_pe)
            q = (q if q_pe is None else torch.cat([q, q_pe], 2)).float()
            k, v = (x.repeat_interleave(self.params.group_size, 1) for x in keys.read(inputs, torch.float32))
            for index, (start, count) in enumerate(zip(group.segments.q_start, group.segments.q_len, strict=True)):
                own = slice(*keys.bounds[index : index + 2])
                scores = self.logits(q[start : start + count], k[own], group, index, inputs.mask, mask_layout)
                for token in range(count):
                    logits[start + token].append(scores[token])
                    values[start + token].append(v[own])
        for token in range(self.num_tokens):
            scores = torch.cat(logits[token], 1)
            lse = scores.logsumexp(1)
            if inputs.attention_sinks is not None:
                lse = torch.logaddexp(lse, inputs.attention_sinks.float())
            out = torch.einsum("hk,khd->hd", (scores - lse[:, None]).exp().nan_to_num(0), torch.cat(values[token]))
            if operands.out_scale is not None:
                out = out * operands.out_scale
            operands.out[token] = convert(out, operands.out.dtype)
            if operands.lse is not None:
                operands.lse[token] = lse

    def logits(self, q, k, group, index, mask, mask_layout):
        scores = torch.einsum("qhd,khd->qhk", q, k) * self.params.scale
        if self.params.soft_cap:
            scores = self.params.soft_cap * torch.tanh(scores / self.params.soft_cap)
        query, key = torch.arange(len(q))[:, None], torch.arange(len(k))
        distance = query + int(group.segments.offset[index]) - key
        visible = distance >= 0 if group.causal else torch.ones_like(distance, dtype=torch.bool)
        if group.window:
            visible &= distance.abs() < group.window
        if mask is not None:
            starts, widths = mask_layout
            visible &= mask[int(starts[index]) + query * int(widths[index]) + key]
        return scores.masked_fill(~visible[:, None], -torch.inf)

    def store(self, x, pool, scale, slots):
        x = convert(x.float() / torch.full((1,), scale), pool.dtype)
        for token, slot in enumerate(slots.tolist()):
            if slot >= 0:
                pool[divmod(slot, self.params.page_size)] = x[token]


class FusedKernel(WholeKernel):
    applies_epilogue = True

    def plan(self, groups, step, num_tokens, steady):
        self.writes_cache = True
        self.reads_inputs = not self.params.quantized and not self.params.latent and not step.rows.single
        super().plan(groups, step, num_tokens, steady)


class Whole(AttentionBackend):
    batch_kernel = WholeKernel
    features = frozenset(["window", "custom mask", "soft cap", "FP8 cache", "INT8 cache", "MLA"])


class Fused(Whole):
    batch_kernel = FusedKernel
