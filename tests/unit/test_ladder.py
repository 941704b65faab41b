from psrt.sync.ladder import Ladder, Rung


def rungs(stock_seconds):
    return {
        "stock": Rung(stock_seconds, 1),
        "exact": Rung(stock_seconds * 0.6, 1),
        "lossy": Rung(stock_seconds / 15, 1.03),
    }


def climb(ways, step_seconds, slack=0):
    ladder, way = Ladder(slack), next(iter(ways))
    while way not in ladder.timed:
        way = ladder.after_timing(ways, way, step_seconds[way])
    return way, list(ladder.timed)


def test_a_fast_link_tries_nothing_else():
    assert climb(rungs(0.02), {"stock": 1.0}) == ("stock", ["stock"])


def test_a_slow_link_goes_straight_to_the_codec():
    assert climb(rungs(3), {"stock": 4.0, "lossy": 1.3}) == ("lossy", ["stock", "lossy"])


def test_a_codec_that_costs_more_than_its_bytes_save_is_dropped():
    assert climb(rungs(1), {"stock": 2.0, "lossy": 2.5, "exact": 1.7}) == ("exact", ["stock", "lossy", "exact"])


def test_slack_buys_the_milder_way():
    seconds = {"stock": 2.0, "exact": 1.6, "lossy": 1.1}
    assert [climb(rungs(1), seconds, slack)[0] for slack in (0, 0.5, 1)] == ["lossy", "exact", "stock"]
