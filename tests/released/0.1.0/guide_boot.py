import torch

import graphlife


def main(me):
    reduce = graphlife.OneShotAllReduce(me.group, max_bytes=128 * 1024, device=me.device)
    x, out = torch.ones(8, 512, device=me.device), {}

    def step(batch):
        return reduce.all_reduce(batch * 2)

    with graphlife.CaptureSession("boot", group=me.group, device=me.device) as boot:
        with graphlife.CaptureSession("target") as target:
            for n in (8, 4, 2, 1):
                step(x[:n])  # warm-up, on the target's channel
                with target.capture(f"decode/{n}"):
                    out[n] = step(x[:n])
        with graphlife.CaptureSession("draft") as draft, draft.capture("decode/1"):
            step(x[:1])

    target.graphs["decode/4"].replay()
    result = out[4].mean().item()
    boot.close()
    reduce.close()
    return result


if __name__ == "__main__":
    print(graphlife.testing.run_ranks(main, 2))  # [4.0, 4.0]
