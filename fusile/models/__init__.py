"""Whole architectures, their published weights, and text generation."""

from fusile.models.agents.agent import Agent
from fusile.models.agents.bandits import UCB1, BernoulliThompson, EpsilonGreedy, GaussianThompson, GradientBandit
from fusile.models.agents.dqn import DQN
from fusile.models.agents.policy_gradients import A2C, PPO, REINFORCE
from fusile.models.agents.running import Episodes, evaluate_agent, train_agent
from fusile.models.agents.tabular import SARSA, ExpectedSARSA, QLearning
from fusile.models.agents.transitions import Transitions, generalized_advantages
from fusile.models.autoencoders.plain import Autoencoder
from fusile.models.autoencoders.quantized import VQVAE
from fusile.models.autoencoders.variational import VAE
from fusile.models.bert import Bert, BertConfig
from fusile.models.bert_heads import (
    BertForMaskedLM,
    BertForQuestionAnswering,
    BertForSequenceClassification,
    BertForTokenClassification,
)
from fusile.models.diffusion.model import Diffusion
from fusile.models.diffusion.schedules import ddpm_schedule, karras_schedule
from fusile.models.diffusion.solvers import ddim, ddpm, dpm_solver, dpm_solver_pp
from fusile.models.diffusion.transformers import DiT, JiT
from fusile.models.evaluation import perplexity
from fusile.models.gans.dcgan import DCGAN
from fusile.models.gans.model import GAN
from fusile.models.generation import generate, stream
from fusile.models.gguf.files import GGUFFile, GGUFTensor, read_gguf
from fusile.models.gpt2 import GPT2, GPT2Config
from fusile.models.heads import with_head
from fusile.models.llama import Llama
from fusile.models.llama_config import LlamaConfig
from fusile.models.loading import from_pretrained
from fusile.models.resnet import ResNet, ResNetConfig, ResNetForImageClassification
from fusile.models.saving import save_pretrained
from fusile.models.tokenizer import Tokenizer, load_tokenizer
from fusile.models.unet import UNet

__all__ = [
    "A2C",
    "Agent",
    "Autoencoder",
    "BernoulliThompson",
    "Bert",
    "BertConfig",
    "BertForMaskedLM",
    "BertForQuestionAnswering",
    "BertForSequenceClassification",
    "BertForTokenClassification",
    "DCGAN",
    "DQN",
    "DiT",
    "Diffusion",
    "Episodes",
    "EpsilonGreedy",
    "ExpectedSARSA",
    "GAN",
    "GGUFFile",
    "GGUFTensor",
    "GPT2",
    "GPT2Config",
    "GaussianThompson",
    "GradientBandit",
    "JiT",
    "Llama",
    "LlamaConfig",
    "PPO",
    "QLearning",
    "REINFORCE",
    "ResNet",
    "ResNetConfig",
    "ResNetForImageClassification",
    "SARSA",
    "Tokenizer",
    "Transitions",
    "UCB1",
    "UNet",
    "VAE",
    "VQVAE",
    "ddim",
    "ddpm",
    "ddpm_schedule",
    "dpm_solver",
    "dpm_solver_pp",
    "evaluate_agent",
    "from_pretrained",
    "generalized_advantages",
    "generate",
    "karras_schedule",
    "load_tokenizer",
    "perplexity",
    "read_gguf",
    "save_pretrained",
    "stream",
    "train_agent",
    "with_head",
]


def __dir__() -> list[str]:
    return __all__
