import graphlife
from graphlife import testing


def main(me):
    try:
        with testing.inject("vote", rank=1):
            with graphlife.CaptureSession("boot", group=me.group, device=me.device):
                pass
    except (testing.InjectedFault, graphlife.CaptureAborted) as error:
        testing.assert_no_leaks()
        return type(error).__name__


if __name__ == "__main__":
    print(testing.run_ranks(main, 2))  # ['CaptureAborted', 'InjectedFault']
