import unittest

from intervals import merge


class Merge(unittest.TestCase):
    def test_separate_intervals_stay_apart(self):
        self.assertEqual(merge([(5, 6), (1, 2)]), [(1, 2), (5, 6)])

    def test_overlapping_intervals_join(self):
        self.assertEqual(merge([(1, 4), (3, 8)]), [(1, 8)])

    def test_an_inner_interval_disappears(self):
        self.assertEqual(merge([(1, 9), (3, 4)]), [(1, 9)])
