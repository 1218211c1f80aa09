"""Random graphs for the property tests, and the form in which two graphs are compared."""

from hypothesis import strategies as st

from tests.datasets.writers import CLASSES, PREDICATES, Graph


@st.composite
def graph_lists(draw):
    graphs = []
    for number in range(draw(st.integers(3, 6))):
        sides = st.tuples(st.integers(0, 30), st.integers(0, 30), st.integers(1, 16), st.integers(1, 16))
        boxes = [(x, y, x + 2 * w, y + 2 * h) for x, y, w, h in draw(st.lists(sides, min_size=1, max_size=4))]
        # Equal graphs would be one image.
        boxes[0] = (boxes[0][0] + 100 * number, boxes[0][1], boxes[0][2] + 100 * number, boxes[0][3])
        labels = [draw(st.integers(1, len(CLASSES))) for _ in boxes]
        row = st.integers(0, len(boxes) - 1)
        relation = st.tuples(row, row, st.integers(1, len(PREDICATES)))
        relations = draw(st.lists(relation, min_size=number < 3, max_size=4, unique=True))
        graphs.append(Graph(str(number), "train" if number else "test", boxes, labels, relations))
    return graphs


def triplets(graph, classes, predicates):
    ends = [(*box, classes[label - 1]) for box, label in zip(graph.boxes, graph.labels, strict=True)]
    return sorted((ends[s], predicates[p - 1], ends[o]) for s, o, p in graph.relations)
