"""Trust-region Newton steps on the average-information matrix (Gilmour, Thompson and Cullis 1995).

With α = K⁻¹(y − m), that matrix is ½ (∂ᵢK α)ᵀ K⁻¹ (∂ⱼK α) + ∂ᵢmᵀ K⁻¹ ∂ⱼm. It is the mean of the observed and the
expected information, never indefinite, and takes one solve for each parameter.
"""
