"""pymoo: a genetic search whose evaluations are tasks."""

import ray
from pymoo.algorithms.soo.nonconvex.ga import GA
from pymoo.core.problem import ElementwiseProblem
from pymoo.optimize import minimize
from pymoo.parallelization.ray import RayParallelization


class Sphere(ElementwiseProblem):
    def _evaluate(self, x, out, *args, **kwargs):
        out["F"] = (x**2).sum()


ray.init(num_cpus=2)
problem = Sphere(n_var=3, n_obj=1, xl=-5, xu=5, elementwise_runner=RayParallelization())
print("=>", minimize(problem, GA(pop_size=20), ("n_gen", 5), seed=1).F.round(6))
